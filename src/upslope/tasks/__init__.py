"""Upslope's own envs. `import upslope` registers them with Gymnasium."""
