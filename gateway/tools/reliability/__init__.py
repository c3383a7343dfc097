"""Evidence for how much an agent may do alone, from the records of its runs."""
