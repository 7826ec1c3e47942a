"""Any policy as a SavedModel, and the noiseless acting that it does."""
