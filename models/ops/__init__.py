"""Operations on jagged histories."""
