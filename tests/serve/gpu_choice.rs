//! A GPU that is present and not used gets one line that says why. The driver here is a mock.
#![cfg(target_os = "linux")]

use std::process::Command;

use crate::process::{TINY, terrace};

/// What Terrace calls before it has checked its libraries, for one H100.
const DRIVER: &str = r#"
int cuInit(int flags) { return STATUS; }
int cuDriverGetVersion(int* version) { *version = DRIVER; return 0; }
int cuDeviceGetCount(int* count) { *count = 1; return 0; }
int cuDeviceGet(int* device) { *device = 0; return 0; }
int cuDeviceGetName(char* name) { name[0] = 'G'; name[1] = 0; return 0; }
/* The major compute capability, and the shared memory for a thread block. */
int cuDeviceGetAttribute(int* value, int key) { *value = key == 75 ? MAJOR : key == 97 ? SHARED : 0; return 0; }
int cuDevicePrimaryCtxRetain(long* context) { *context = 1; return 0; }
int cuDevicePrimaryCtxRelease_v2() { return 0; }
int cuCtxGetCurrent(long* context) { *context = 1; return 0; }
int nvrtcVersion(int* major, int* minor) { *major = 13; *minor = 0; return 0; }
int nvrtcGetNumSupportedArchs(int* count) { *count = 1; return 0; }
int nvrtcGetSupportedArchs(int* archs) { *archs = 90; return 0; }
long cublasLtGetVersion() { return 130000; }
"#;

/// The exit code and the log of a short benchmark, on a machine with that driver.
fn run([status, driver, major, shared]: [u32; 4], backend: &str) -> (Option<i32>, String) {
    let folder = tempfile::tempdir().unwrap();
    let file = |name| folder.path().join(name);
    let values =
        format!("enum {{ STATUS={status}, DRIVER={driver}, MAJOR={major}, SHARED={shared} }};");
    std::fs::write(file("mock.c"), values + DRIVER).unwrap();
    let mut compiler = Command::new("cc");
    compiler.args(["-shared", "-fPIC", "-o"]).args([file("libcuda.so"), file("mock.c")]);
    assert!(compiler.status().unwrap().success());
    for name in ["libnvrtc.so", "libcublasLt.so"] {
        std::fs::hard_link(file("libcuda.so"), file(name)).unwrap();
    }
    let mut command = terrace(&format!("bench {TINY} --prompt 2 --gen 2 --backend {backend}"));
    let output = command.env("LD_LIBRARY_PATH", folder.path()).output().unwrap();
    (output.status.code(), String::from_utf8(output.stderr).unwrap())
}

#[test]
fn the_reason_is_a_warning_by_default_and_an_error_if_the_gpu_was_asked_for() {
    let shared = 227 << 10;
    for (machine, reason) in [
        ([803, 13_000, 9, shared], "CUDA_ERROR_SYSTEM_DRIVER_MISMATCH"),
        ([0, 11_080, 9, shared], "its driver is for CUDA 11.8"),
        ([0, 12_040, 9, shared], "put the libraries of CUDA 12"),
        ([0, 13_000, 7, shared], "older than Ampere"),
        ([0, 13_000, 9, 48 << 10], "49152 bytes of shared memory"),
        ([0, 13_000, 12, shared], "does not compile for sm_120"),
    ] {
        let (code, log) = run(machine, "auto");
        let warnings: Vec<_> = log.lines().filter(|line| line.contains("WARN")).collect();
        assert_eq!((code, warnings.len()), (Some(0), 1), "{log}");
        assert!(warnings[0].contains(reason) && warnings[0].contains("using the CPU"), "{log}");
        let (code, log) = run(machine, "cuda");
        assert!(code == Some(1) && log.contains(reason), "{log}");
    }
}
