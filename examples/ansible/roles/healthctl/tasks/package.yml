- name: Copy the package
  ansible.builtin.copy:
    src: "{{ healthctl_package }}"
    dest: "{{ healthctl_copy }}"
    mode: "0644"

- name: Install the deb
  ansible.builtin.apt:
    deb: "{{ healthctl_copy }}"
    allow_downgrade: true
  when: healthctl_copy.endswith('.deb')

- name: Install the rpm
  ansible.builtin.dnf:
    name: "{{ healthctl_copy }}"
    allow_downgrade: true
    disable_gpg_check: true  # `make rpm` does not sign
  when: not healthctl_copy.endswith('.deb')
