healthctl_enforce: false
