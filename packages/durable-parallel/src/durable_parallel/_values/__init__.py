"""The plain values that users pass in and get back."""
