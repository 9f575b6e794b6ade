"""Which of an adapter's keys mean what."""
