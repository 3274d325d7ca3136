"""Other processes: workers, a pool of jobs, and the ranks of `torchrun`."""
