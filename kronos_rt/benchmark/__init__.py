"""`kronos-rt bench`: latency on this machine, beside its floor and the reference."""
