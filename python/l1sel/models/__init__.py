"""Operations on users' models: cloning, head detection, cost counting and fingerprinting."""
