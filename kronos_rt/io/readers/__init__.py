"""Reading bars from files and frames."""
