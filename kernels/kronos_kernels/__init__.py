"""Operations on arrays, in three kernel sets that share one interface (see api.py)."""
