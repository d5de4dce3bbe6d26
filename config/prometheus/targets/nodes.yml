# One entry a rack. A target is a host name, with a port if that is not 19400:
#
# - labels: { rack: r01 }
#   targets: [gpu001, gpu002, gpu003]
- labels: { rack: local }
  targets: [localhost]
