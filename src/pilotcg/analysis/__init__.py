"""Reading what pilots left, and replaying and comparing it. No manager or supervisor needs any of this."""
