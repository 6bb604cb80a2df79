"""The batch written blind: none of its cases had been put through optest when it was committed."""
