"""What has changed since a result was stored: in the code, in the data, or in a file."""
