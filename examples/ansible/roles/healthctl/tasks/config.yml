# Files can be wrong only in combination, so the whole folder is validated before any of it is used.
- name: Make a draft folder
  ansible.builtin.tempfile:
    path: /run
    state: directory
    prefix: healthctl-draft-
  register: healthctl_draft
  changed_when: false
  check_mode: false

- name: Validate the draft, then use it
  block:
    - name: Draft the site's files
      ansible.builtin.copy:
        src: "{{ healthctl_config }}/"
        dest: "{{ healthctl_draft.path }}"
        mode: "0644"
        directory_mode: "0755"
      changed_when: false
      check_mode: false

    - name: Draft a conf.d, if the site has none
      ansible.builtin.file:
        path: "{{ healthctl_draft.path }}/conf.d"
        state: directory
        mode: "0755"
      changed_when: false
      check_mode: false

    - name: Draft whether to enforce
      ansible.builtin.copy:
        content: "[agent]\nenforce = {{ healthctl_enforce | bool | lower }}\n"
        dest: "{{ healthctl_draft.path }}/{{ healthctl_enforce_file }}"
        mode: "0644"
      changed_when: false
      check_mode: false

    - name: Validate the draft
      ansible.builtin.command: /usr/bin/healthctl config validate {{ healthctl_draft.path }}/config.toml
      changed_when: false
      check_mode: false

    - name: Put the files in place
      ansible.builtin.copy:
        remote_src: true
        src: "{{ healthctl_draft.path }}/{{ item }}"
        dest: /etc/healthctl/{{ item }}
        mode: "0644"
      loop: "{{ healthctl_files }}"
      register: healthctl_written
  always:
    - name: Remove the draft
      ansible.builtin.file:
        path: "{{ healthctl_draft.path }}"
        state: absent
      changed_when: false
      check_mode: false

- name: List the node's conf.d
  ansible.builtin.find:
    paths: /etc/healthctl/conf.d
    patterns: "*.toml"
    file_type: any
  register: healthctl_found

- name: Set aside the files that the folder does not have
  ansible.builtin.command:
    argv: [mv, --backup=numbered, "{{ item }}", "{{ item }}.removed"]
    removes: "{{ item }}"
  loop: "{{ healthctl_found.files | map(attribute='path') | list }}"
  when: item | relpath('/etc/healthctl') not in healthctl_files
  register: healthctl_removed

# A reload would not take up `listen` and [paths]. A restart refuses no request.
- name: Run the agent on this config
  ansible.builtin.systemd:
    name: healthctl
    state: "{{ 'restarted' if healthctl_written is changed or healthctl_removed is changed else 'started' }}"
