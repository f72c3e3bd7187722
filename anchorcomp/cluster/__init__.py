"""Executes planned tasks, as Slurm jobs or on the local machine."""
