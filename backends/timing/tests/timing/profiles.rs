//! The profile files.

use terrace_timing::Profile;
use terrace_timing::profile::Basis;

use crate::machine;

#[test]
fn a_profile_survives_being_written_and_read_with_a_byte_order_mark() {
    for name in Profile::built_in_names() {
        let profile = machine(name);
        assert_eq!(profile.name, name);
        let saved = format!("\u{feff}{}", profile.to_toml().replace('\n', "\r\n"));
        assert_eq!(Profile::from_toml(&saved), Ok(profile));
    }
}

#[test]
fn nothing_of_rubin_claims_to_be_measured() {
    let rubin = machine("rubin");
    assert!(!rubin.to_toml().contains("basis = \"measured\"") && rubin.coverage.is_empty());
    assert!(machine("gb300").kernels.iter().any(|kernel| kernel.basis == Basis::Measured));
}

#[test]
fn a_bad_edit_is_named() {
    let text = machine("gb300").to_toml();
    let cases = [
        ("version = 1", "version = 2", "version 2"),
        ("hbm_gb_s = { value = 8000.0", "hbm_gb_s = { value = 0", "from 0.001"),
        ("hbm_gb_s = { value = 8000.0", "hbm_gb_s = { value = nan", "from 0.001"),
        ("hbm_gb_s =", "hbm_gbs =", "hbm_gbs"),
        ("basis = \"datasheet\"", "basis = \"rumour\"", "rumour"),
        ("usable_memory = { value = 0.92", "usable_memory = { value = 92", "usable_memory"),
        ("compute = 0.", "compute = 1.", "`compute` is 1."),
        ("launch = ", "launch = -", "Launch"),
        ("name = \"gb300\"", "name = \"../gb300\"", "`name`"),
    ];
    for (good, bad, cause) in cases {
        let error = Profile::from_toml(&text.replacen(good, bad, 1)).unwrap_err();
        assert!(error.contains(cause), "{bad}: {error}");
    }
    assert!(Profile::find("gb3000").unwrap_err().0.contains("gb300, tpuv7"));
}
