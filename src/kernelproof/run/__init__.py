"""Take planned cases through their backends."""
