//! Reads a module's matrix from the tensors that each quantizing tool leaves for it.
//!
//! The tensors say which layout a module has, so a checkpoint may mix them and leave any module out.

use safetensors::Dtype;

use crate::checkpoint::{Checkpoint, Tensor};
use crate::minifloat::E4M3_MAX_CODE;
use crate::modules::{Module, Modules};
use crate::{FP8_BLOCK, Format, MXFP4_BLOCK, Matrix, Result};

/// A matrix of a checkpoint.
pub(crate) struct StoredModule<'a, 'm> {
    pub(crate) checkpoint: &'a Checkpoint,
    pub(crate) module: &'m Module,
}

impl<'a> StoredModule<'a, '_> {
    /// Its format, found without reading its weights.
    pub(crate) fn format(&self) -> Result<Format> {
        let codes = self.codes()?;
        match codes.dtype {
            Dtype::U8 if self.scale()?.dtype == Dtype::F8_E4M3 => Ok(Format::Nvfp4),
            Dtype::U8 => Ok(Format::Mxfp4),
            Dtype::F8_E4M3 => Ok(match self.scale()?.dims {
                [] | [_] => Format::Fp8,
                [rows @ .., 1] if self.covers_rows(rows.iter().product()) => Format::Fp8,
                _ => Format::Fp8Blocks,
            }),
            _ => match (codes.float_format()?, self.scale()) {
                (format, Err(_)) => Ok(format),
                (_, Ok(_)) => Err(codes.error("has a scale, but was saved uncompressed")),
            },
        }
    }

    pub(crate) fn matrix(&self) -> Result<Matrix<'a>> {
        let (rows, cols, format) = (self.module.rows, self.module.cols, self.format()?);
        self.module.check_splits(format)?;
        let codes = self.codes()?;
        let mut block_scales = Vec::new();
        if !cols.is_multiple_of(format.column_unit()) {
            let cause = format!("is {}, whose blocks do not divide {cols} inputs", format.name());
            return Err(codes.error(cause));
        }
        codes.expect(&match format {
            _ if format.is_plain() => self.module.plain_dims(),
            _ if self.suffixed("_blocks").is_some() => {
                [self.module.dims(rows, cols / MXFP4_BLOCK), vec![MXFP4_BLOCK / 2]].concat()
            }
            _ => self.module.dims(rows, format.bytes(cols)),
        })?;
        let zero_point = self.find("weight_zero_point");
        if let Some(tensor) = zero_point.filter(|zeros| zeros.bytes.iter().any(|&byte| byte != 0)) {
            return Err(tensor.error("is not zero; asymmetric quantization is not supported"));
        }
        if codes.dtype == Dtype::F8_E4M3 && largest(codes.bytes, 0x7f) > E4M3_MAX_CODE {
            return Err(codes.error("holds NaN"));
        }
        let scales = match format {
            Format::Fp8 => {
                let scale = self.scale()?;
                let scales = finite(&scale)?;
                if !self.covers_rows(scales.len()) {
                    return Err(scale.error(format!("is {:?}, for {rows} rows", scale.dims)));
                }
                self.for_rows(scales)
            }
            Format::Fp8Blocks => {
                let scale = self.scale()?;
                scale.expect(
                    &self.module.dims(rows.div_ceil(FP8_BLOCK), cols.div_ceil(FP8_BLOCK)),
                )?;
                block_scales = finite(&scale)?.into_iter().flat_map(f32::to_le_bytes).collect();
                vec![1.0]
            }
            Format::Nvfp4 => {
                block_scales = self.byte_scales(format, E4M3_MAX_CODE)?;
                self.for_rows(self.global_scales()?)
            }
            Format::Mxfp4 => {
                block_scales = self.byte_scales(format, u8::MAX - 1)?;
                vec![1.0]
            }
            _ => vec![1.0],
        };
        Ok(self.module.arranged(Matrix::scaled(
            rows,
            cols,
            format,
            codes.bytes,
            block_scales,
            scales,
        )))
    }

    fn byte_scales(&self, format: Format, most: u8) -> Result<Vec<u8>> {
        let scale = self.scale()?;
        if !matches!(scale.dtype, Dtype::F8_E4M3 | Dtype::F8_E8M0 | Dtype::U8) {
            return Err(scale.error(format!("is {}; FP4 has scales of one byte", scale.dtype)));
        }
        scale
            .expect(&self.module.dims(self.module.rows, self.module.cols / format.column_unit()))?;
        match largest(scale.bytes, u8::MAX) <= most {
            true => Ok(scale.bytes.to_vec()),
            false => Err(scale.error("holds a scale that is negative or NaN")),
        }
    }

    /// ModelOpt stores the factor, and compressed-tensors the divisor.
    fn global_scales(&self) -> Result<Vec<f32>> {
        let (tensor, divides) = match self.find("weight_scale_2") {
            Some(tensor) => (tensor, false),
            None => (self.part("weight_global_scale")?, true),
        };
        let values = finite(&tensor)?;
        let is_one = values.len() == 1 || Some(values.len()) == self.module.stacked;
        if !is_one || divides && !values.iter().all(|divisor| divisor.is_normal()) {
            return Err(tensor.error("must be one number for each matrix, and not zero"));
        }
        Ok(values.into_iter().map(|value| if divides { value.recip() } else { value }).collect())
    }

    /// Whether this many scales are one for the tensor, for each expert in it, or for each row.
    fn covers_rows(&self, scales: usize) -> bool {
        [Some(1), self.module.stacked, Some(self.module.rows)].contains(&Some(scales))
    }

    /// Such scales, as one or as one for each row.
    fn for_rows(&self, scales: Vec<f32>) -> Vec<f32> {
        let each = if scales.len() == 1 { 1 } else { self.module.rows / scales.len() };
        scales.into_iter().flat_map(|scale| std::iter::repeat_n(scale, each)).collect()
    }

    pub(crate) fn codes(&self) -> Result<Tensor<'a>> {
        let bare = || self.suffixed("").or_else(|| self.suffixed("_blocks"));
        self.find("weight_packed").or_else(bare).map_or_else(|| self.part("weight"), Ok)
    }

    /// Despite its name, `weight_scale_inv` multiplies too.
    fn scale(&self) -> Result<Tensor<'a>> {
        if self.suffixed("_blocks").is_some() {
            return self.checkpoint.tensor(&format!("{}_scales", self.module.name));
        }
        self.find("weight_scale_inv").map_or_else(|| self.part("weight_scale"), Ok)
    }

    /// A tensor of a bare module. OpenAI's MXFP4 has `_blocks` of codes and their `_scales`.
    fn suffixed(&self, suffix: &str) -> Option<Tensor<'a>> {
        self.checkpoint
            .tensor(&format!("{}{suffix}", self.module.name))
            .ok()
            .filter(|_| self.module.bare)
    }

    fn part(&self, part: &str) -> Result<Tensor<'a>> {
        self.checkpoint.tensor(&format!("{}.{part}", self.module.name))
    }

    fn find(&self, part: &str) -> Option<Tensor<'a>> {
        self.part(part).ok()
    }
}

/// The scale of each of a layer's key heads and then value heads, under any name that vLLM knows it
/// by; 1 where there is none.
pub(crate) fn kv_scales(
    checkpoint: &Checkpoint,
    modules @ Modules { names, .. }: Modules,
    layer: usize,
    heads: usize,
) -> Result<Vec<f32>> {
    let (attention, mut all) = (names.attention, Vec::new());
    for (part, projection) in [("k_scale", names.qkv[1]), ("v_scale", names.qkv[2])] {
        let spellings = [
            format!("{attention}.{part}"),
            format!("{attention}.attn.{part}"),
            format!("{projection}.{part}"),
            format!("{projection}.output_scale"),
            format!("{attention}.kv_scale"),
        ];
        let find = |name: &String| checkpoint.tensor(&modules.in_layer(layer, name)).ok();
        let Some(tensor) = spellings.iter().find_map(find) else {
            all.extend(vec![1.0; heads]);
            continue;
        };
        let scales = finite(&tensor)?;
        if ![1, heads].contains(&scales.len()) || scales.iter().any(|&scale| scale <= 0.0) {
            return Err(tensor.error("must be one positive number, or one for each key-value head"));
        }
        all.extend(scales.iter().cycle().take(heads));
    }
    Ok(all)
}

fn largest(bytes: &[u8], mask: u8) -> u8 {
    bytes.iter().fold(0, |largest, byte| largest.max(byte & mask))
}

fn finite(tensor: &Tensor) -> Result<Vec<f32>> {
    let values = tensor.as_row()?.values();
    match values.iter().all(|value| value.is_finite()) {
        true => Ok(values),
        false => Err(tensor.error("holds a scale that is not finite")),
    }
}
