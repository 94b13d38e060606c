"""Operations with platform-specific implementations, each tested against a reference."""
