//! A model with its weights in the precision that a row states, whatever its checkpoint has.

use std::path::Path;

use serde_json::Value;
use terrace_spec::{Formats, ModelSpec, Purpose, WeightFormat};

/// The checkpoint in `folder`. Where a row states a precision, one that is quantized in a way that
/// is not modelled will do too, since only its layers count.
pub(super) fn checkpoint(folder: &Path, precision: &str) -> Result<ModelSpec, String> {
    ModelSpec::from_folder(folder, Purpose::Simulate).or_else(|error| {
        let layers = (!precision.is_empty()).then(|| unquantized(folder)).flatten();
        layers.ok_or_else(|| error.to_string())
    })
}

fn unquantized(folder: &Path) -> Option<ModelSpec> {
    let json = std::fs::read(folder.join("config.json")).ok()?;
    let mut config: Value = serde_json::from_slice(&json).ok()?;
    for place in ["/quantization_config", "/text_config/quantization_config"] {
        config.pointer_mut(place).map(Value::take);
    }
    ModelSpec::from_json(&config.to_string(), Purpose::Simulate).ok()
}

/// `model` in `precision`, a label in lower case. An empty one leaves it as it is stored.
pub(super) fn stated(mut model: ModelSpec, precision: &str) -> Result<ModelSpec, String> {
    let stored = model.stored.feed_forward;
    let format = match precision {
        "" => stored,
        // Both four-bit floats are published as `fp4`. A model that comes in MXFP4 is run in it.
        "fp4" if stored == WeightFormat::Mxfp4 => stored,
        "fp4" => WeightFormat::Nvfp4,
        "bfloat16" | "fp16" | "float16" => WeightFormat::Bf16,
        "float8" | "fp8_e4m3" | "fp8_block" => WeightFormat::Fp8,
        name => WeightFormat::named(name).ok_or(format!("precision `{name}` is not modelled"))?,
    };
    if format != stored {
        // A mixture of experts keeps a wider attention, but never another format of four bits.
        let is_narrow = model.stored.attention.bytes() < 1.0;
        model.stored = if is_narrow { Formats::all(format) } else { model.formats(Some(format)) };
    }
    Ok(model)
}
