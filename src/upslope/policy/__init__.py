"""From a raw observation to an env action, and the file that stores how."""
