//! Finds tensors in memory-mapped safetensors files, single or sharded.

use std::collections::HashMap;
use std::fs::File;
use std::ops::Range;
use std::path::{Path, PathBuf};

use memmap2::Mmap;
use safetensors::{Dtype, SafeTensorError, SafeTensors};

use crate::{BackendError, Format, Matrix, Result};

struct Entry {
    shard: usize,
    dtype: Dtype,
    dims: Vec<usize>,
    bytes: Range<usize>,
}

pub(crate) struct Checkpoint {
    folder: PathBuf,
    shards: Vec<Mmap>,
    entries: HashMap<String, Entry>,
}

impl Checkpoint {
    pub(crate) fn open(folder: &Path) -> Result<Self> {
        let mut checkpoint =
            Self { folder: folder.to_owned(), shards: Vec::new(), entries: HashMap::new() };
        for name in terrace_shape::weight_files(folder).map_err(BackendError::new)? {
            let path = folder.join(name);
            let failed = |cause| BackendError(format!("{}: {cause}", path.display()));
            checkpoint.add_shard(&path).map_err(failed)?;
        }
        Ok(checkpoint)
    }

    /// The tensor called `name`, which must have the dimensions `dims`. A vector is one row.
    pub(crate) fn tensor(&self, name: &str, dims: &[usize]) -> Result<Matrix<'_>> {
        let failed = |cause: String| {
            BackendError(format!("{}: tensor `{name}` {cause}", self.folder.display()))
        };
        let entry = self.entries.get(name).ok_or_else(|| failed("is missing".into()))?;
        let format = match entry.dtype {
            Dtype::F32 => Format::F32,
            Dtype::F16 => Format::F16,
            Dtype::BF16 => Format::Bf16,
            other => {
                return Err(failed(format!("is {other}; only BF16, F16 and F32 can be loaded")));
            }
        };
        if entry.dims != dims {
            return Err(failed(format!("is {:?}, but config.json implies {dims:?}", entry.dims)));
        }
        let (&cols, rows) = dims.split_last().expect("a weight has a dimension");
        let codes = &self.shards[entry.shard][entry.bytes.clone()];
        Ok(Matrix::plain(rows.iter().product(), cols, format, codes))
    }

    /// Unmaps the pages that were read, so that they do not count as our memory beside their
    /// packed copies.
    pub(crate) fn release_pages(&self) {
        #[cfg(unix)]
        for shard in &self.shards {
            // SAFETY: the mapping is read-only, so a later access reads the same bytes again.
            let _ = unsafe { shard.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) };
        }
    }

    fn add_shard(&mut self, path: &Path) -> std::result::Result<(), String> {
        let file = File::open(path).map_err(|error| error.to_string())?;
        // SAFETY: sound unless the file is changed while the model loads; it is unmapped after.
        let map = unsafe { Mmap::map(&file) }.map_err(|error| error.to_string())?;
        let (header, metadata) = SafeTensors::read_metadata(&map).map_err(|error| match error {
            SafeTensorError::MetadataIncompleteBuffer
            | SafeTensorError::HeaderTooSmall
            | SafeTensorError::InvalidHeaderLength => {
                format!("truncated or damaged: its {} bytes do not match its header", map.len())
            }
            other => format!("not a safetensors file: {other}"),
        })?;
        let data = size_of::<u64>() + header;
        for (name, info) in metadata.tensors() {
            let bytes = data + info.data_offsets.0..data + info.data_offsets.1;
            let shard = self.shards.len();
            self.entries
                .insert(name, Entry { shard, dtype: info.dtype, dims: info.shape.clone(), bytes });
        }
        self.shards.push(map);
        Ok(())
    }
}
