- name: Install the package
  ansible.builtin.import_tasks: package.yml
  tags: package

- name: Install the config
  ansible.builtin.import_tasks: config.yml
  tags: config
