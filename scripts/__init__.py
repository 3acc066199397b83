"""What ./dev runs. Uses only the standard library, since it installs everything else."""
