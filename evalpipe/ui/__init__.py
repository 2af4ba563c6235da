"""`evalpipe ui`: the local app for reading runs and labelling rows."""
