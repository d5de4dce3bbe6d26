"""`healthctl init --from-nhc`: from a config of LBNL Node Health Check to one of ours."""
