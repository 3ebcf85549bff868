"""The parser of lavaan's model syntax."""
