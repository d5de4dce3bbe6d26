- name: Install healthctl
  hosts: all
  become: true
  gather_facts: false
  roles:
    - role: healthctl
      healthctl_config: "{{ playbook_dir }}/fleet"
