"""Model calls: their usage, their prices and the spans that report them."""
