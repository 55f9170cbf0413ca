"""Every file that the package stores or reads from a run's folder."""
