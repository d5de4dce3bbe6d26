healthctl_copy: "/var/cache/healthctl{{ healthctl_package | splitext | last }}"
healthctl_fragments: >-
  {{ query('fileglob', healthctl_config ~ '/conf.d/*.toml') | map('basename') | map('regex_replace', '^', 'conf.d/') | list }}
# Read last, so it wins over the site's files.
healthctl_enforce_file: conf.d/zz-enforce.toml
healthctl_files: "{{ ['config.toml', healthctl_enforce_file] + healthctl_fragments }}"
