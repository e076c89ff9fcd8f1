"""Operations, their sharding, and the loop over chunks. It knows no loss and no table."""
