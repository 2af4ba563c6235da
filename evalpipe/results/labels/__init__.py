"""People's labels: their store, the random sample to label, and sheets of them."""
