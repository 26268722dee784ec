"""Starting, watching and stopping the processes of a job. Nothing here imports torch."""
