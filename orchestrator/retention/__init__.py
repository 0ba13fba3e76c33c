"""What may leave a store and when, and deleting it: for `rm`, for `gc`, and for the controller's `keep_for`."""
