import os

# Triton reads this as it is imported, so test_interpreter.py runs that folder in a process of its own.
collect_ignore = [] if os.environ.get("TRITON_INTERPRET") == "1" else ["interpreted"]
