"""Takes the model requests that an app makes with its own clients through the run's endpoints."""
