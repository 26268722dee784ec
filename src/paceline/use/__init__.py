"""Using a trained model: scoring, labelling and exporting."""
