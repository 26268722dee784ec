"""Starting, watching and stopping the processes of a job. The launcher and agents never import torch."""
