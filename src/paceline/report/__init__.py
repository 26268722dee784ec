"""What a run tells its user: lines, a live display, and the files of the run folder."""
