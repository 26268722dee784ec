"""Options, each declared once as a typed field. Nothing here imports torch."""
