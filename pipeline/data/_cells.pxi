# Columns with no Python object for a value, and the loops between them and bytes. vectors.py has the contract.

cdef struct Cell:
    const uint8_t* at  # NULL for a null, whose number is 0
    int64_t number  # the value, or the size of the text at `at`

cdef const uint8_t* SOME = b""  # the `at` of a number


@cython.final
@cython.no_gc
cdef class Cells:
    """Integers, times, texts or short decimals, and in expressions also truths. It never changes once filled."""

    cdef Cell* cell
    cdef Py_ssize_t size
    cdef Kind kind
    cdef int scale  # of decimals, whose numbers are unscaled
    cdef object owner  # of the bytes that texts lie in
    cdef list decoded

    def __dealloc__(self):
        PyMem_Free(self.cell)

    def __len__(self):
        return self.size

    cdef inline object get(self, Py_ssize_t index, uint32_t* misses):
        cdef Cell cell = self.cell[index]
        cdef Input source
        if cell.at == NULL:
            return None
        if self.kind == STRING:
            source.at, source.end = cell.at, cell.at + cell.number
            return get_kept_text(&source, cell.number, misses)
        if self.kind == TIMESTAMP:
            return make_moment(cell.number)
        if self.kind == DECIMAL:
            return make_decimal(cell.number, self.scale)
        if self.kind == BOOLEAN:
            return cell.number != 0
        return cell.number

    cdef list values(self):
        cdef Py_ssize_t index
        cdef uint32_t misses = PATIENCE - 128  # a batch is short, so it gives up on unique texts sooner
        if self.decoded is None:
            self.decoded = [self.get(index, &misses) for index in range(self.size)]
        return self.decoded


cdef Cells new_cells(Kind kind, Py_ssize_t capacity, object owner):
    """It is empty. The caller fills `cell`, and then sets `size`."""
    cdef Cells cells = Cells.__new__(Cells)
    cells.cell = <Cell*>PyMem_Malloc((capacity + 1) * sizeof(Cell))
    if cells.cell == NULL:
        raise MemoryError()
    cells.kind, cells.owner = kind, owner
    return cells


def values(vector):
    return (<Cells>vector).values() if type(vector) is Cells else vector


def gather(vector, indexes):
    cdef tuple wanted = tuple(indexes)
    cdef Py_ssize_t at, index, size = len(vector)
    cdef Cells given, made
    if type(vector) is not Cells:
        return [None if index == -1 else vector[check_index(index, size)] for index in wanted]
    given = <Cells>vector
    made = new_cells(given.kind, len(wanted), given.owner)
    for at in range(len(wanted)):
        index = wanted[at]
        made.cell[at] = Cell(NULL, 0) if index == -1 else given.cell[check_index(index, size)]
    made.size, made.scale = len(wanted), given.scale
    return made


cdef inline Py_ssize_t check_index(Py_ssize_t index, Py_ssize_t size) except -1:
    if not 0 <= index < size:
        raise IndexError("the vector has no such row")
    return index


def vector_micros(vector, int64_t less, int64_t pane, otherwise):
    cdef Cells cells = vector if type(vector) is Cells and (<Cells>vector).kind == TIMESTAMP else None
    cdef list found = [], moments = None if cells is not None else list(values(vector))
    cdef Py_ssize_t index
    cdef int64_t count = 0, start = 0
    if pane < 1:
        raise ValueError("a pane is at least one microsecond")
    last = None
    for index in range(len(vector)):
        if cells is not None:
            count = cells.cell[index].number if cells.cell[index].at != NULL else otherwise(None)
        elif not plain_moment(moments[index], &count):
            count = otherwise(moments[index])
        count -= less
        if last is None or not start <= count < start + pane:
            start = count if pane == 1 else count - (count % pane + pane) % pane
            last = start
        found.append(last)
    return found


@cython.boundscheck(True)
def vector_latest(vector, list weights not None, otherwise):
    cdef Cells cells = vector if type(vector) is Cells and (<Cells>vector).kind == TIMESTAMP else None
    cdef Py_ssize_t index
    cdef int64_t most = INT64_MIN
    if len(weights) != len(vector):
        raise ValueError("the columns differ in length")
    if cells is None:
        times = vector_micros(vector, 0, 1, otherwise)
        return max([time for time, weight in zip(times, weights) if weight > 0], default=None)
    for index in range(cells.size):
        if cells.cell[index].at == NULL:
            otherwise(None)
        elif cells.cell[index].number > most and weights[index] > 0:
            most = cells.cell[index].number
    return None if most == INT64_MIN else most


def vector_of_times(micros, otherwise):
    cdef tuple counts = tuple(micros)
    cdef Cells made = new_cells(TIMESTAMP, len(counts), None)
    cdef int64_t count = 0
    for each in counts:
        if not (plain_int(each, &count) and is_moment(count)):
            return [otherwise(each) for each in counts]
        made.cell[made.size] = Cell(SOME, count)
        made.size += 1
    return made


cdef inline bint is_ascii(const uint8_t* data, Py_ssize_t size) noexcept:
    cdef uint64_t bits = 0, word = 0
    cdef Py_ssize_t at
    if size < 8:
        for at in range(size):
            bits |= data[at]
    else:
        memcpy(&bits, data + size - 8, 8)
        for at in range(0, size - 8, 8):
            memcpy(&word, data + at, 8)
            bits |= word
    return not bits & 0x8080808080808080ULL


cdef inline Step bare_step(Step step):
    """Without the union that lets a value be null."""
    if step.kind == UNION and step.count == 2 and step.sole_branch >= 0 and step.null_branch >= 0:
        return <Step>step.children[step.sole_branch]
    return step


cdef struct Field:
    Cell* cells  # NULL if its values are objects
    Kind kind
    int null_branch  # -1 if it has none
    PyObject* step
    PyObject* vector


@cython.final
@cython.internal
cdef class Scan:
    """Reads rows into vectors that have room for them. It checks all that `read` does."""

    cdef Output space
    cdef Field* fields
    cdef Py_ssize_t width, size
    cdef list vectors
    cdef Step record

    def __cinit__(self, Step record not None, Py_ssize_t capacity, owner):
        cdef Step child, step
        cdef Cells cells
        cdef Field field
        if record.kind != RECORD:
            raise TypeError("the codec is not that of a record")
        self.record, self.space, self.vectors = record, new_output(), []
        for child in record.children:
            step = bare_step(child)
            field = Field(NULL, step.kind, -1 if step is child else child.null_branch, <PyObject*>child, NULL)
            vector = []
            if step.kind in (LONG, TIMESTAMP, STRING) or (step.kind == DECIMAL and step.node.precision <= 18):
                vector = cells = new_cells(step.kind, capacity, owner)
                cells.scale, field.cells, field.step = step.scale, cells.cell, <PyObject*>step
            self.vectors.append(vector)
            field.vector = <PyObject*>vector
            self.space.put(&field, sizeof(Field))
        self.fields, self.width = <Field*>self.space.data, len(self.vectors)

    cdef int add(self, Input* source) except -1:
        """A row, or with no source a row of nulls."""
        cdef Field* field
        cdef Cell* cell
        cdef int64_t number = 0
        cdef Py_ssize_t position
        cdef Input text
        if source != NULL:
            source.empty_items = 0
        for position in range(self.width):
            field = self.fields + position
            if field.cells == NULL:
                (<list>field.vector).append(None if source == NULL else read(<Step>field.step, source, 1))
                continue
            cell = field.cells + self.size
            if source == NULL or (field.null_branch >= 0 and present(source) == field.null_branch):
                cell[0] = Cell(NULL, 0)
                continue
            if not try_long(source, &number):
                raise DecodeError("a number is not sound")
            cell[0] = Cell(SOME, number)
            if field.kind == STRING or field.kind == DECIMAL:
                text, cell.at = source[0], try_take(source, number)
                if cell.at == NULL:
                    raise DecodeError("a length is not sound")
                if field.kind == DECIMAL:
                    if not plain_unscaled(<Step>field.step, cell.at, number, &cell.number):
                        raise DecodeError("a decimal is not plain")
                elif not is_ascii(cell.at, number):
                    get_text(&text, number)
            elif field.kind == TIMESTAMP and not is_moment(number):
                raise DecodeError("a time is out of range")
        self.size += 1
        return 0

    cdef list finish(self):
        for vector in self.vectors:
            if type(vector) is Cells:
                (<Cells>vector).size = self.size
        return self.vectors


def scan_rows(Codec codec not None, datas, bytes prefix not None):
    """A vector for each field of packed rows. None if any is of another version, or is not plainly sound."""
    cdef tuple batch = tuple(datas)
    cdef Scan scan = Scan(codec.root, len(batch), batch)
    cdef Input source
    try:
        for data in batch:
            start_input(&source, data, 0)
            if source.at == source.end:
                scan.add(NULL)
            elif take_prefix(&source, prefix):
                scan.add(&source)
                finish(&source)
            else:
                return None
    except Exception:
        return None
    return scan.finish()


def scan_changes(
    Codec codec not None, bytes frame not None, bytes name not None, messages, bint retractions, dict deletes
):
    """The halves of enveloped changes, as vectors, weights and origins. None unless each value is plainly
    sound, and is of a kind that was asked for. The last two are None if every change is one new row.
    """
    cdef MessageBlock batch = with_values(messages)
    cdef Scan scan = Scan(codec.root, batch.count * (1 + retractions), batch)
    cdef list weights = None, origins = None
    cdef Input source
    cdef Py_ssize_t index
    cdef int64_t op
    cdef bint before, after
    try:
        for index in range(batch.count):
            op, source.at = DELETE, batch.held[index].value
            if source.at != NULL:
                source.end = source.at + batch.held[index].size
                if not (take_frame(&source, frame) and take_prefix(&source, name)):
                    return None
                read_envelope(&source, False)
                if not try_long(&source, &op):
                    return None
            before, after = op == RETRACT or op == CORRECT, op != RETRACT and op != DELETE
            if not APPEND <= op <= DELETE or before > retractions or (op == DELETE and deletes is None):
                return None
            if weights is None and (before or not after):
                weights, origins = [1] * index, list(range(index))
            if source.at == NULL:
                deletes[index] = None
                continue
            if present(&source) != before:
                return None
            if before:
                scan.add(&source)
                weights.append(-1)
                origins.append(index)
            if present(&source) != after:
                return None
            if after:
                scan.add(&source)
                if weights is not None:
                    weights.append(1)
                    origins.append(index)
            if present(&source) != (op == DELETE):
                return None
            if op == DELETE:
                deletes[index] = get_bytes(&source, get_long(&source))
            if source.at != source.end:
                return None
    except Exception:
        return None
    return scan.finish(), weights, origins


cdef list checked_vectors(vectors, Py_ssize_t count, Py_ssize_t size):
    """Each as Cells or a tuple, which cannot change while it is read."""
    cdef list checked = [each if type(each) is Cells else tuple(each) for each in vectors]
    if len(checked) != count or any([len(each) != size for each in checked]):
        raise ValueError("there must be a column for each field, all equally long")
    return checked


cdef inline int put_cell(Output out, Step step, Cells cells, Py_ssize_t index) except -1:
    """The cells are of the step's own kind."""
    cdef Cell cell = cells.cell[index]
    cdef Py_ssize_t size = cell.number if cells.kind == STRING else 0
    cdef uint8_t* at
    if cell.at == NULL:
        return write(step, None, out, 1)
    if out.capacity - out.size < 20 + size:
        out.grow(20 + size)
    at = out.data + out.size
    if step.kind == UNION:
        at = place_long(at, step.sole_branch)
    if cells.kind == DECIMAL or cells.kind == BOOLEAN:
        out.size = at - out.data
        return put_unscaled(out, cell.number) if cells.kind == DECIMAL else out.put_byte(cell.number != 0)
    at = place_long(at, cell.number)
    if size:
        memcpy(at, cell.at, size)
    out.size = at + size - out.data
    return 0


cdef bint cells_fit(Cells cells, Step step) noexcept:
    cdef Py_ssize_t index
    if cells.kind != step.kind or cells.scale != step.scale:
        return False
    for index in range(cells.size if cells.kind == DECIMAL else 0):
        if not -step.limit < cells.cell[index].number < step.limit:
            return False
    return True


def pack_vectors(Codec codec not None, vectors, Py_ssize_t size, bytes prefix not None):
    cdef Step record = codec.root
    cdef list columns = checked_vectors(vectors, record.count, size), packed = []
    cdef Output out = new_output()
    cdef Py_ssize_t index, position = 0
    cdef PyObject* step
    cdef PyObject* column
    if record.kind != RECORD:
        raise TypeError("the codec is not that of a record")
    for position, each in enumerate(columns):
        if type(each) is Cells and not cells_fit(<Cells>each, bare_step(<Step>record.children[position])):
            columns[position] = tuple(values(each))
    try:
        for index in range(size):
            out.clear()
            out.put_raw(prefix)
            for position in range(record.count):
                step, column = <PyObject*>record.children[position], <PyObject*>columns[position]
                if type(<object>column) is tuple:
                    write(<Step>step, (<tuple>column)[index], out, 1)
                else:
                    put_cell(out, <Step>step, <Cells>column, index)
            packed.append(out.value())
    except Misfit as misfit:
        raise misfit.within(f".{record.names[position]}").error(codec.name) from None
    return packed


def build_rows(Builder builder not None, vectors):
    cdef Py_ssize_t index, position, size = len(vectors[0]) if len(vectors) else 0
    cdef list columns = checked_vectors(vectors, builder.count, size)
    cdef uint32_t misses
    if not builder.direct:
        return [builder.cls(**dict(zip(builder.names, row))) for row in zip(*map(values, columns))]
    cdef list rows = [allocate(builder.cls) for _ in range(size)]
    for position, column in enumerate(columns):
        misses = PATIENCE - 128
        for index in range(size):
            value = (<tuple>column)[index] if type(column) is tuple else (<Cells>column).get(index, &misses)
            builder.fill(rows[index], position, value)
    return rows


def bare_keys(vector, str kind_name):
    """The Kafka key of each value of a key's one field. None if any takes Python."""
    cdef Cells cells = vector if type(vector) is Cells else None
    cdef Output out = new_output()
    cdef Py_ssize_t index
    cdef list keys = []
    if cells is None or cells.kind != KEY_KINDS.get(kind_name):
        return None
    for index in range(cells.size):
        if cells.cell[index].at == NULL or cells.kind == BOOLEAN:
            return None
        out.clear()
        if cells.kind == STRING:
            out.put(cells.cell[index].at, cells.cell[index].number)
        else:
            out.put_big(cells.cell[index].number, 8)
        keys.append(out.value())
    return keys


cdef inline void turn(Output out, Py_ssize_t start, bint descending, bint nulls_last) noexcept:
    """Make the field that has just been written, from `start`, sort another way."""
    cdef Py_ssize_t at
    if not out.data[start]:
        out.data[start] = 0xFF if nulls_last else 0
    elif descending:
        for at in range(start, out.size):
            out.data[at] ^= 0xFF


def ordered_vectors(Ordered codec not None, vectors, Py_ssize_t size, bytes turns=None):
    """The ordered key of each row. None if any takes Python.

    For each field, `turns` has 1 if it descends, and 2 more if its nulls are last.
    """
    if turns is not None and len(turns) != codec.count:
        raise ValueError("there must be a turn for each field")
    cdef const char* turned = NULL if turns is None else PyBytes_AS_STRING(turns)
    cdef list columns = checked_vectors(vectors, codec.count, size), keys = []
    cdef const char* kinds = codec.kinds
    cdef const char* nullable = codec.nullable
    cdef Output out = new_output()
    cdef Py_ssize_t index, position, start
    cdef PyObject* column
    cdef Cell cell
    for position, each in enumerate(columns):
        if type(each) is Cells and (<Cells>each).kind != kinds[position]:
            return None
    for index in range(size):
        out.clear()
        for position in range(codec.count):
            column, start = <PyObject*>columns[position], out.size
            if type(<object>column) is tuple:
                if not put_ordered(out, kinds[position], nullable[position], (<tuple>column)[index]):
                    return None
            else:
                cell = (<Cells>column).cell[index]
                out.put_byte(cell.at != NULL)
                if cell.at == NULL:
                    if not nullable[position]:
                        return None
                elif kinds[position] == STRING:
                    put_escaped(out, <const char*>cell.at, cell.number)
                elif kinds[position] == BOOLEAN:
                    out.put_byte(cell.number != 0)
                else:
                    out.put_big(<uint64_t>cell.number ^ SIGN, 8)
            if turned != NULL:
                turn(out, start, turned[position] & 1, turned[position] & 2)
        keys.append(out.value())
    return keys
