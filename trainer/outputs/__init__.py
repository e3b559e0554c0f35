"""Where a command may write, so that it replaces none of the user's files."""
