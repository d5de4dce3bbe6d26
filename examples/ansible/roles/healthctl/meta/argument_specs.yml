argument_specs:
  main:
    short_description: Install healthctl's package and one config folder
    options:
      healthctl_package:
        description: The deb or the rpm, on the machine that runs Ansible.
        type: path
        required: true
      healthctl_config:
        description: A folder there with config.toml and, if needed, conf.d/*.toml.
        type: path
        required: true
      healthctl_enforce:
        description: Whether gates deny and nodes are drained. If false, the agent only observes.
        type: bool
        default: false
