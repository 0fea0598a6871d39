//! The tensors and the configuration with which compressed-tensors stores each format.

use safetensors::Dtype;
use serde_json::{Map, Value, json};

use super::shards::Shards;
use crate::modules::Module;
use crate::{Format, Matrix, Result};

pub(super) fn dtype(format: Format) -> Dtype {
    match format {
        Format::F32 => Dtype::F32,
        Format::F16 => Dtype::F16,
        Format::Bf16 => Dtype::BF16,
        Format::Fp8 | Format::Fp8Blocks => Dtype::F8_E4M3,
        Format::Int8 => Dtype::I8,
        Format::Nvfp4 | Format::Mxfp4 => Dtype::U8,
    }
}

/// Adds a module's tensors. `original` is the type of the model.
pub(super) fn add(
    shards: &mut Shards,
    module: &Module,
    matrix: &Matrix,
    original: Format,
) -> Result<()> {
    let matrix = module.to_store(matrix);
    let (rows, cols, format) = (matrix.rows(), matrix.cols(), matrix.format());
    if module.bare && format.is_plain() {
        let (name, dims) = (module.name.clone(), module.plain_dims());
        return shards.add(name, dtype(format), &dims, matrix.codes().to_vec());
    }
    let mut add = |part: &str, dtype, dims: &[usize], bytes: &[u8]| {
        shards.add(format!("{}.{part}", module.name), dtype, dims, bytes.to_vec())
    };
    if format.is_fp4() {
        add("weight_packed", dtype(format), &module.dims(rows, cols / 2), matrix.codes())?;
    } else {
        add("weight", dtype(format), &module.dims(rows, cols), matrix.codes())?;
    }
    let blocks = module.dims(rows, cols / format.column_unit());
    match format {
        Format::Fp8 => {
            let scales = Matrix::plain(1, rows, Format::F32, bytemuck::cast_slice(matrix.scales()));
            add(
                "weight_scale",
                dtype(original),
                &module.dims(rows, 1),
                scales.convert(original).codes(),
            )
        }
        Format::Nvfp4 => {
            add("weight_scale", Dtype::F8_E4M3, &blocks, matrix.block_scales())?;
            add("weight_global_scale", Dtype::F32, &[1], &matrix.row_scale(0).recip().to_le_bytes())
        }
        Format::Mxfp4 => add("weight_scale", Dtype::U8, &blocks, matrix.block_scales()),
        _ => Ok(()),
    }
}

/// The `quantization_config` for modules in these formats, or `None` if none is quantized.
/// `plain` are the other linear modules.
pub(super) fn config(
    modules: &[(&str, Format)],
    plain: impl Iterator<Item = String>,
) -> Option<Value> {
    let kinds = [
        (Format::Fp8, "float-quantized", json!({"num_bits": 8, "strategy": "channel"})),
        (
            Format::Nvfp4,
            "nvfp4-pack-quantized",
            json!({"num_bits": 4, "strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"}),
        ),
        (
            Format::Mxfp4,
            "mxfp4-pack-quantized",
            json!({"num_bits": 4, "strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}),
        ),
    ];
    let (mut groups, mut formats, mut rest) = (Map::new(), Vec::new(), modules.to_vec());
    for (kind, format, mut weights) in kinds {
        let mut targets: Vec<_> = rest.extract_if(.., |m| m.1 == kind).map(|m| m.0).collect();
        if targets.is_empty() {
            continue;
        }
        if targets.len() == modules.len() {
            targets = vec!["Linear"];
        }
        (weights["type"], weights["symmetric"], weights["dynamic"]) =
            ("float".into(), true.into(), false.into());
        let group = json!({
            "format": format, "weights": weights, "input_activations": null,
            "output_activations": null, "targets": targets,
        });
        groups.insert(format!("group_{}", groups.len()), group);
        formats.push(format);
    }
    let format = if formats.len() > 1 { "mixed-precision" } else { formats.first()? };
    let ignore: Vec<_> = rest.iter().map(|&(name, _)| name.to_owned()).chain(plain).collect();
    Some(json!({
        "quant_method": "compressed-tensors", "quantization_status": "compressed",
        "format": format, "kv_cache_scheme": null, "ignore": ignore, "config_groups": groups,
    }))
}
