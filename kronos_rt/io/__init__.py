"""Files in and out: readers, table writers, atomic writes, versioned JSON and progress bars."""
