"""What each of Ray's workers imports before its first task."""
