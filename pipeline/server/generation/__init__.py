"""What every API needs to generate text: settings, conversations, and answers as they come."""
