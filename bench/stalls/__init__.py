"""How long one large message holds up other callers, and how much memory it takes."""
