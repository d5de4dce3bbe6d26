"""AMD and Intel GPUs. Files are those below drivers/gpu/drm/. NVIDIA's messages belong to the xid check."""

from checks.kernel import reasons
from checks.kernel.messages import ADDRESS

# Which of the tags come before the text differs between releases. {1} is the number of a RAS event.
_AMD = rf"amdgpu ({ADDRESS}): (?:amdgpu: |\[drm\] |\*ERROR\* |\{{\d+\}} ?){{0,4}}"
# Older releases name no device.
_AMD_BARE = r"(?:amdgpu: |\[drm(?::\w+(?:\.\w+)* \[amdgpu\])?\] (?:\*ERROR\* )?)"
_AMD_COUNT = rf"{_AMD}(?:socket: \d+,? (?:die: \d+,? )?)?[1-9]\d* (?:new )?"
_INTEL = rf"(?:xe|i915) ({ADDRESS}): (?:\[drm\] |\*ERROR\* |Tile\d+: |GT\d+:? |GUC: ){{0,5}}"

FAULTS = {
    reasons.GPU_UNCORRECTED: [
        # amd/amdgpu/amdgpu_ras.c and amdgpu_ras_eeprom.c
        rf"{_AMD_COUNT}uncorrectable hardware errors detected",
        rf"{_AMD}(?:uncorrectable hardware error ?\(ERREVENT_ATHUB_INTERRUPT\)|Uncorrectable error detected in)",
        rf"{_AMD}(?:Saved bad pages \d+ reaches threshold|RAS records:\d+ exceed threshold)",
        rf"{_AMD}This GPU is in BAD status",
        # xe/xe_hw_error.c
        rf"{_INTEL}\[Hardware Error\]: .{{0,80}} (?:uncorrectable|UNCORRECTABLE|FATAL)\b",
    ],
    reasons.GPU_WEDGED: [
        # amd/amdgpu/amdgpu_device.c, amdgpu_job.c and amdgpu_kms.c
        rf"{_AMD}(?:GPU reset(?:\(\d+\) failed| end with ret = -\d)|ASIC reset failed|asic reset on init failed)",
        rf"{_AMD}(?:device lost from bus!|Fatal error during GPU init)",
        rf"(?:{_AMD}|{_AMD_BARE})(?:GPU Recovery Failed: -\d|PCIe error recovery failed)",
        # drm_drv.c, for every driver
        rf"(?:{_AMD}|{_INTEL})device wedged, needs recovery",
        # xe/xe_device.c and xe_gt.c; i915/i915_gem.c, gem/i915_gem_pm.c and gt/intel_reset.c.
        # i915 can start a message with a process's name, so each needs more than 15 characters.
        rf"{_INTEL}(?:CRITICAL: Xe has declared device \S+ as wedged|reset failed \(-\w+\))",
        rf"{_INTEL}(?:Failed to (?:re-)?initialize GPU(?:\[\d+\])?, declaring it wedged|Failed to reset chip)",
    ],
    reasons.GPU_RESET: [
        # amd/amdgpu/amdgpu_device.c and amdgpu_job.c
        rf"{_AMD}(?:GPU reset(?: begin!| succeeded|\(\d+\) succeeded)|device wedged, but )",
        rf"(?:{_AMD}|{_AMD_BARE})ring \S+ timeout, (?:signaled seq|but soft recovered)",
        # xe/xe_guc_submit.c and xe_gt.c; i915/i915_gpu_error.c and gt/intel_reset.c
        rf"{_INTEL}(?:Engine reset\b|Timedout job: |reset (?:started|done)|device wedged, but )",
        rf"{_INTEL}(?:GPU HANG: ecode|Resetting \w+ for )",
    ],
    reasons.GPU_ERROR: [
        # amd/amdgpu/amdgpu_ras.c. The driver retires a poisoned page, and the GPU goes on.
        rf"{_AMD_COUNT}deferred hardware errors detected",
        rf"(?:{_AMD}|amdgpu: )(?:GPU reset for \w+ )?RAS poison consumption",
        rf"{_AMD}RAS records:\d+ exceeds 90% of threshold",
        # amd/pm/ and amd/amdkfd/
        rf"{_AMD}(?:SMU: I'm not done with your previous command|Failed to send message:? 0x\w+, re)",
        rf"{_AMD}(?:ERROR: GPU (?:over temperature range|HW Critical Temperature)|WARN: GPU thermal throttling)",
        rf"(?:{_AMD}|amdgpu: )(?:MES|The cp) might be in (?:an )?unrecoverable state",
        # xe/ and i915/gt/. A GuC load that fails for good also wedges the GPU.
        rf"{_INTEL}(?:(?:GuC )?(?:fw )?load failed|GuC initialization failed|Failed to reset GuC)",
        rf"{_INTEL}(?:GuC engine reset request failed|\w+ reset request timed out)",
        rf"{_INTEL}(?:TLB|tlb) invalidation (?:response timed out|fence timeout)",
    ],
}

RECOVERIES = {
    reasons.GPU_WEDGED: [
        rf"{_AMD}GPU reset\(\d+\) succeeded",
        # drm_drv.c, when the driver has been bound again
        rf"\[drm\] Initialized (?:amdgpu|xe|i915) [\d. ]+ for ({ADDRESS}) on minor",
    ],
}
