"""Reading, geometry and regions."""
