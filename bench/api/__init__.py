"""What a method sees: its decorator, the stream and the prediction record."""
